"""Every private name of torch that rondel uses, each with the versions of torch that it was seen in."""
