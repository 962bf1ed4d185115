package fleet

// A change of a worker's settings keeps its index, unless it changes the block size, the address of the event
// socket or the id. Replay then fills the index again, as far as it reaches. When only the id changes, the
// old worker serves until the new one is ready.
//
// The index also outlasts an agent's restart, unless the engine has restarted too. If the engine cannot
// replay everything, the new agent never hears of the old blocks' eviction, so they are dropped once the
// engine has stored a cache's worth of new ones.
//
// A pod that also has an agent still says when its worker was started and when to drain it, and takes the
// deletion cost. No annotation can set a pod's overrides. An API server that hangs is noticed after about 45
// s, and until then only health checks find an engine that has gone.
