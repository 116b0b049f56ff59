"""What dataset modules read lists with, and how those modules are found."""
