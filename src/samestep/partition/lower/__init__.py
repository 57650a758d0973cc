"""Writing a plan out as one graph for all devices. Nothing is decided here."""
