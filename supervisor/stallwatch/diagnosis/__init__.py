"""Pure analysis: a snapshot and a log in; cause, culprits and advice out."""
