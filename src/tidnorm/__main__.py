from tidnorm.cli import main

main()
