from forkgym.harness.cli import main

main()
