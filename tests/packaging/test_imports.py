"""Importing the package stays cheap, and needs none of the extras."""

EXTRAS_AND_COMMAND_LINE = {
    *("psycopg", "psycopg_pool", "asyncpg", "aiosqlite", "sqlalchemy", "pydantic", "django"),
    *("aio_pika", "litestar", "uvicorn", "jinja2", "boto3", "prometheus_client"),
    *("opentelemetry", "uvloop", "watchfiles", "cyclopts", "rich"),
}


def test_importing_and_running_a_job_loads_no_extra_and_no_command_line_library(project):
    project.write_file(
        "script.py",
        """
        import sys
        import sendoff

        app = sendoff.App()

        @app.task
        def greet(name: str):
            print("hello", name)

        greet.enqueue("Ada")
        app.drain()
        print(*sys.modules)
        """,
    )
    greeting, modules = project.run_python("script.py").stdout.splitlines()
    assert greeting == "hello Ada"
    assert EXTRAS_AND_COMMAND_LINE.isdisjoint(modules.split())
    assert "sendoff.cli" not in modules.split()
