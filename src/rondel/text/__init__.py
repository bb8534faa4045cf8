"""What rondel tells the user: messages and tables. Also how a user's file becomes text."""
