"""Runs the files named on standard input, one after another, as the module `__main__`."""


def _serve():
    import os
    import sys
    import traceback
    from pathlib import Path

    for line in sys.stdin:
        step, status = Path(line.strip()), "0"
        with step.with_suffix(".out").open("a") as output:
            os.dup2(output.fileno(), 1)
            try:
                exec(compile(step.read_text(), "<example>", "exec"), globals())
            except Exception:
                traceback.print_exc(file=sys.stdout)
                status = "1"
        step.with_suffix(".status").write_text(status)


_serve()
