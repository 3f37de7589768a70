from vca_gen.commands.main import main

raise SystemExit(main())
