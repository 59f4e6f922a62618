"""Text to ids and back. The engine process uses only the stop matcher and reasoning parser."""
