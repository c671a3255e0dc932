"""What a crew is: its nodes, their edges and groups, and the checked plan. Nothing here runs."""
