"""What is known of a tensor before the graph runs: its sizes, its layout and maybe its value."""
