// Package replica makes the routers of one fleet act as one. Each tells the
// others of its requests, and they queue, count and predict them as their own.
//
// A Replica does no I/O and reads no clock, so the simulator drives the same
// code as a Link does on the bus. Messages may be lost, repeated or reordered.
//
// # The subject "routers"
//
// Routers of different releases exchange these bytes. A field with no type is an
// unsigned varint, a text is such a length and that many bytes, and u64 is little-endian.
//
//	message = sender:u64 sequence note*
//	note    = kind id body
//	request = model:text tenant:text flags priority+100 max_tokens count prompt*
//	prompt  = base_model:text block_size eagle tokens counted exact count hash:u64*
//
//	kind            body
//	1  arrived      request
//	2  sent         worker:text rank
//	3  both         worker:text rank request
//	4  first token
//	5  ended        served output_tokens cached_tokens+1
//	6  state        count, then for each live request 4*(id - the id before) + phase
//	7  leaving
//
// The last two have the id 0. A message whose sequence is not above the last from
// its sender is ignored. A request has a prompt for each way in which its model's
// workers cut blocks. A split request is sent as two, each with an id of its own.
// The flags, the phases and the special values are beside the encoder, in wire.go.
//
// # The subject "suspects"
//
// From a request's first failure, routers tell each other where it goes, so that
// together they let it reach only a few engines. Package dispatch writes all but the sender.
//
//	message = sender:u64 kind:u8 fingerprint:u64 age:u32 worker
//
//	1  It was served, and worker is empty.
//	2  It was sent to the worker.
//	3  It left the worker, with no sign of harm.
//	4  The worker gave an error or broke off.
//	5  The worker was silent.
//
// The fingerprint is that of prompt.Request, seeded with the sum of the XXH3 hashes
// of the path and the query. The age is the milliseconds since the request was sent
// to the worker, whose id is the rest of the message. Nothing is repeated, so a
// router that joins later knows only what it hears from then on.
package replica
