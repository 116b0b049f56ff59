"""Find dataset modules, and give them the tools to read lists of utterances."""
