"""Text in, text out: everything between a protocol's wire format and a rank's token ids."""
