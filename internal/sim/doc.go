package sim

// The router's choice of a source and the stores' eviction are the product's own code. The transfers between
// stores, and the order of a drain, are a model of the real ones. Saving a block takes no time in it, and the
// disk admits every block. In a roll, a store has the default drain grace to give its blocks away.
//
// The transfer of a split request begins when its prefill has ended. It shares each machine's link with other
// such transfers, but not with stores, and the prefiller's blocks are pinned until it ends. The hit rate
// counts the prefiller's cache.
//
// Every rule for autoscaling but Dynamo's acts through a model of Kubernetes' autoscaler, with the windows
// and rate limits of its own ScaledObject. A simulated fleet never goes to zero. A search for a size stops at
// 1,024 workers, and one for a rate at 1,024 times more or less.
