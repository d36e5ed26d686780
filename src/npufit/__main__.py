from npufit.cli.main import main

raise SystemExit(main())
