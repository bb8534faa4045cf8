"""What rondel tells the user: messages, tables and the start-up line."""
