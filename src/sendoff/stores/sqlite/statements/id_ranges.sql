-- name: in_id_list
id IN (SELECT value FROM json_each(:ids))

-- name: in_id_range
id BETWEEN :first_id AND :last_id

-- name: jobs_in_id_list
json_each(:ids) AS entry CROSS JOIN sendoff_jobs AS job ON job.id = entry.value

-- name: jobs_in_id_range
sendoff_jobs AS job NOT INDEXED WHERE {in_id_range}
