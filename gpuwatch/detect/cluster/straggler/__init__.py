"""`straggler`: one rank differs from its peers in a way that holds a distributed job back."""
