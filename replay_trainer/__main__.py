from replay_trainer.cli import main

raise SystemExit(main())
