"""What a trial would cost: its work is counted, and a sample of each kind of work is timed."""
