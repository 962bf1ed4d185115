package metrics

// No label holds a client's text, and a worker, model, adapter, class or key takes its series with it when it
// leaves. In the time between tokens, a migration is one long gap, and so is a wait for a client that reads
// slowly.
