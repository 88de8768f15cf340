from stallwatch.cli.main import main

main()
