package activity

// A request's record has no prompt and no API key, only the key's name. It has the status of an engine's
// error but not its message, which may quote the prompt.
