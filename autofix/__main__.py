from autofix.cli.main import main

main(prog_name="autofix")
