"""Times Billfish's experts call beside the peers that are installed. See README.md."""
