"""All code that determines tokens. Its hash is the generation of the tokenizer and tokenize stages."""
