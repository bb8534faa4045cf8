from rondel.cli import main

raise SystemExit(main())
