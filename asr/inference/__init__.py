"""Run a trained model over recordings and streams, to transcribe or align them."""
