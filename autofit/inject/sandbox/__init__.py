"""Keep a trial of the user's code from their files, their accounts and their keyboard."""
