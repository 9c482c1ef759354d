from medquorum.cli import main

raise SystemExit(main())
