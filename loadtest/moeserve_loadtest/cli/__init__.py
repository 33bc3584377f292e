"""The command line of `moeserve bench`."""
