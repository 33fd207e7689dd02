"""BEAM3R: a neural radiotherapy dose engine. Research software, not a medical device."""
