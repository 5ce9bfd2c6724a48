// Graphile Worker at its fastest settings. It responds to each line of JSON on stdin.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

const [, , modules, connectionString, address] = process.argv;
const { Logger, makeWorkerUtils, run } = createRequire(modules)("graphile-worker");
const logger = new Logger(() => () => {});
const utilities = await makeWorkerUtils({ connectionString, logger });
await utilities.migrate();
const epoch = Date.now() - 86_400_000;
const numbers = [];
let enqueued = 0;
let runner;

async function startWorker(keys, handle) {
  const worker = {
    concurrentJobs: 24,
    maxPoolSize: 25,
    localQueue: { size: keys ? 500 : 2000 },
    completeJobBatchDelay: keys ? 0 : 25,
    ...(keys && { pollInterval: 1 }),
  };
  runner = await run({ connectionString, logger, taskList: { handle }, preset: { worker } });
}

async function queryValue(sql) {
  return (await utilities.withPgClient((client) => client.query(sql))).rows[0].value;
}

const commands = {
  async enqueue({ first, count, keys }) {
    const jobs = Array.from({ length: count }, (_, offset) => {
      const number = first + offset;
      // It orders a named queue by time alone, so each job needs its own.
      const keyed = keys && { queueName: `key-${number % keys}`, runAt: new Date(epoch + number) };
      return { identifier: "handle", payload: { number, address }, ...keyed };
    });
    await utilities.addJobs(jobs);
    enqueued += count;
    return null;
  },

  unfinished: () => queryValue("SELECT count(*)::integer AS value FROM graphile_worker._private_jobs"),

  async start({ duration }) {
    await startWorker(null, ({ number }) => numbers.push(number) && sleep(1000 * duration));
    return null;
  },

  async stop() {
    await runner.stop();
    return numbers;
  },

  async drain({ keys }) {
    const allStarted = Promise.withResolvers();
    let firstStart;
    await startWorker(keys, ({ number }) => {
      firstStart ??= performance.now();
      if (numbers.push(number) === enqueued) allStarted.resolve();
    });
    await allStarted.promise;
    while (await queryValue("SELECT EXISTS (SELECT FROM graphile_worker._private_jobs) AS value")) {
      await sleep(5);
    }
    const seconds = (performance.now() - firstStart) / 1000;
    await runner.stop();
    return { seconds, numbers };
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const { command, ...parameters } = JSON.parse(line);
  console.log(JSON.stringify(await commands[command](parameters)));
}
await utilities.release();
