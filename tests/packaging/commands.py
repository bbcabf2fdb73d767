import subprocess


def attempt(*command, **options):
    """Runs a command, and returns its exit status and all that it printed."""
    done = subprocess.run(
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
        **options,
    )
    return done.returncode, done.stdout


def run(*command, **options):
    status, output = attempt(*command, **options)
    assert status == 0, output
    return output
