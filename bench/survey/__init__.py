"""Times every operation through each interface, at shapes that no kernel was tuned to."""
