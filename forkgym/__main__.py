from forkgym.harness.cli.main import main

main()
