"""Pure decisions: is the job stalled, and what happens next?"""
