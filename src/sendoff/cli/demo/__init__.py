"""`sendoff demo`: an example shop whose emails are delivered although its worker is killed."""
