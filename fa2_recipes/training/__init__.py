"""The step loop and its checkpoints. All use of the private names of TRL's and transformers' trainers is here."""
