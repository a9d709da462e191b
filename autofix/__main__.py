from autofix.cli.main import run

run()
