"""A task defined in the script that is run has the name that a worker gives it on import."""

import pytest

pytestmark = pytest.mark.stores("sqlite")

SCRIPT = """
    import multiprocessing, sys
    import sendoff

    app = sendoff.App()

    @app.task
    def greet():
        print("hello")

    def produce():
        greet.enqueue()

    if __name__ == "__main__":
        if "spawn" in sys.argv:
            multiprocessing.get_context("spawn").Process(target=produce).start()
        elif "reimport" in sys.argv:
            import signup
            signup.produce()
        else:
            produce()
"""


@pytest.mark.parametrize(
    ("command", "module"),
    [
        ("signup.py", "signup"),
        ("-m signup", "signup"),
        ("signup.py spawn", "signup"),
        ("signup.py reimport", "signup"),
        ("package/signup.py", "package.signup"),
        ("-m package.signup", "package.signup"),
        ("-m package", "package.__main__"),
        ("-m namespace.signup", "namespace.signup"),
    ],
)
def test_producer_and_worker_agree_on_the_name(project, url, app, command, module):
    project.use_store(url)
    project.write_file("package/__init__.py", "")
    project.write_file(module.replace(".", "/") + ".py", SCRIPT)
    assert project.run_python(*command.split()).stderr == ""
    assert [job.task for job in app.jobs()] == [f"{module}.greet"]
    assert project.run_python("-c", f"from {module} import app; app.drain()").stdout == "hello\n"
