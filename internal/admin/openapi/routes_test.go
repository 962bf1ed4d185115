package openapi_test

import (
	"github.com/getkin/kin-openapi/openapi3"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/observe/activity"
	"github.com/stoker-llm/stoker/internal/observe/misses"
	"github.com/stoker-llm/stoker/internal/observe/profile"
	"github.com/stoker-llm/stoker/internal/store/control"
)

// These are the bodies for which the handlers have no type with a name.
type (
	WorkerList struct {
		Workers []admin.Worker `json:"workers"`
	}
	NewWorker struct {
		Spec string `json:"spec"`
	}
	BlockList struct {
		SequenceHashes []hashInput `json:"sequence_hashes,omitempty"`
	}
	Failure struct {
		Type  string `json:"type,omitempty"`
		Error struct {
			Type    string `json:"type,omitempty"`
			Message string `json:"message"`
		} `json:"error"`
	}
	anyObject struct{}
	hashInput struct{}
)

var (
	metrics = operation{pattern: "GET /metrics", id: "getMetrics", summary: "Read the Prometheus metrics", replies: []reply{{200, "The metrics.", media("text/plain")}}}
	itself  = operation{pattern: "GET /openapi.json", id: "getOpenAPI", summary: "Read this file", replies: []reply{{200, "This file.", anyObject{}}}}

	tier = path("tier", "The pool: device, host or disk, or G1, G2 or G3.")
	// A store's device pool belongs to an engine.
	whose = query("worker", "The engine whose device pool is meant, where several share the store.")
)

var router = api{
	title: "Stoker router admin API", address: "127.0.0.1:8081",
	operations: []operation{{
		pattern: "GET /workers", id: "listWorkers", summary: "List the workers",
		replies: []reply{{200, "Every worker, whatever its state.", WorkerList{}}},
	}, {
		pattern: "POST /workers", id: "addWorker", summary: "Add a worker, or change its settings",
		body: NewWorker{}, example: `{"spec":"http://10.0.0.5:8000,events=5557"}`,
		replies: []reply{
			{200, "A worker has this id and URL, and takes the new settings.", admin.Worker{}},
			{201, "It is added, and gets requests once it answers.", admin.Worker{}},
			refusal(400, "The spec is malformed."), refusal(409, "The id is taken."), tooLarge, refusal(503, "The fleet can take no worker now."),
		},
	}, {
		pattern: "DELETE /workers/{id...}", id: "removeWorker", summary: "Drain a worker, then remove it",
		parameters: []*openapi3.Parameter{
			path("id", "The worker's id."),
			query("grace", "A time such as 30s. Requests that outlast it are broken off, and move to other workers."),
		},
		replies: []reply{
			{200, "It has gone.", admin.Worker{}}, {202, "It is draining.", admin.Worker{}},
			refusal(400, "The grace is malformed."), refusal(404, "No worker has the id."),
		},
	}, {
		pattern: "POST /undrain/{id...}", id: "undrainWorker", summary: "Undo a drain, even after the worker has left",
		parameters: []*openapi3.Parameter{path("id", "The worker's id.")},
		replies: []reply{
			{200, "It is in the fleet, and not draining.", admin.Worker{}}, refusal(404, "No worker has the id, or was drained under it."),
			refusal(409, "Its file, DNS name, pod or agent no longer offers it."), refusal(503, "Its source has not brought it back yet."),
		},
	}, {
		pattern: "POST /explain", id: "explain", summary: "Show where a request would go, and change nothing",
		parameters: []*openapi3.Parameter{
			query("api", "The API that the body is for. The default is a guess from its fields.").
				WithSchema(openapi3.NewStringSchema().WithEnum("chat", "completions", "responses", "messages", "embeddings")),
		},
		body: anyObject{}, example: `{"model":"stoker-mock","messages":[{"role":"user","content":"Hi"}]}`,
		replies: []reply{
			{200, "The choice, and every candidate.", admin.Explanation{}},
			refusal(400, "The request is malformed or too long for the model."), refusal(404, "No worker serves the model."), tooLarge, refusal(503, "No worker is routable."),
		},
	}, {
		pattern: "GET /misses", id: "getMisses", summary: "Account for every prompt token since the start",
		replies: []reply{{200, "The account, overall and by model and worker.", misses.Summary{}}},
	}, {
		pattern: "GET /diagnosis", id: "getDiagnosis", summary: "Name the faults that cost requests or lower the hit rate, with their cures",
		replies: []reply{{200, "The findings. A healthy fleet has none.", admin.Diagnosis{}}},
	}, {
		pattern: "GET /scale", id: "getScale", summary: "Say how many workers each model and role should have, and why",
		replies: []reply{{200, "The sizes. Routers on one bus give the same.", admin.Scale{}}},
	}, {
		pattern: "GET /scale/keda", id: "getReplicas", summary: "Say how many pods one model and role should have, for KEDA's metrics-api scaler",
		parameters: []*openapi3.Parameter{
			query("model", "Any name of the model. It may be left out if there is only one."),
			query("role", "prefill, decode or both. It may be left out if the model's workers have only one."),
		},
		replies: []reply{
			{200, "The number.", admin.Replicas{}}, refusal(400, "The role is malformed, or several groups of workers fit."),
			refusal(404, "No worker has been seen with this model and role."), refusal(503, "The router has seen no worker yet."),
		},
	}, {
		pattern: "GET /profile", id: "getProfile", summary: "Read the speeds and sizes that the router has learned, for sim --profile and mock --profile",
		parameters: []*openapi3.Parameter{query("model", "Any name of the model. It may be left out if there is only one.")},
		replies: []reply{
			{200, "The profile. If no model is named and there is none to give, it has only a problem.", profile.Profile{}},
			refusal(404, "No ready worker serves the model."), refusal(503, "The router has learned no speeds for the model yet."),
		},
	}, {
		pattern: "GET /activity", id: "getActivity", summary: "Read recent traffic as a time series",
		parameters: []*openapi3.Parameter{query("window", "How far back to go. The default is 5m.").WithSchema(openapi3.NewStringSchema().WithEnum("5m", "1h", "24h"))},
		replies:    []reply{{200, "The series.", activity.Summary{}}, refusal(400, "There is no such window.")},
	}, {
		pattern: "GET /decisions", id: "listDecisions", summary: "List where the latest requests went and why, or find one by its id",
		parameters: []*openapi3.Parameter{query("id", "An X-Request-Id. The reply then has the requests with that id, those that run first, and is empty if none is known.")},
		replies:    []reply{{200, "The decisions, newest first.", activity.Decisions{}}, refusal(400, "The id is empty or too long.")},
	}, {
		pattern: "GET /{$}", id: "getDashboard", summary: "Open the dashboard", open: true,
		replies: []reply{{200, "The page.", media("text/html")}},
	}, {
		pattern: "GET /assets/{file}", id: "getAsset", summary: "Read one of the dashboard's files", open: true,
		parameters: []*openapi3.Parameter{path("file", "The file's name.")},
		replies:    []reply{{200, "The file.", media("*/*")}, refusal(404, "There is no such file.")},
	}, metrics, itself},
}

var store = api{
	title: "Stoker store admin API", address: "127.0.0.1:8082",
	operations: []operation{{
		pattern: "GET /pools", id: "listPools", summary: "Count the blocks of every pool",
		replies: []reply{{200, "The pools that exist.", control.PoolList{}}},
	}, {
		pattern: "GET /pools/{tier}", id: "getPool", summary: "Count the blocks of one pool",
		parameters: []*openapi3.Parameter{tier, whose},
		replies:    []reply{{200, "The pool.", control.Pool{}}, refusal(400, "A worker must be named."), noPool, engineFailed},
	}, {
		pattern: "POST /pools/reset", id: "resetPools", summary: "Empty every pool, device first, and stop at the first error",
		replies: []reply{{200, "The pools that were emptied.", control.PoolsReset{}}, refusal(400, "Hashes and a worker need a tier."), active, engineFailed},
	}, {
		pattern: "POST /pools/{tier}/reset", id: "resetPool", summary: "Empty a pool, or with a body take some blocks out of it",
		parameters: []*openapi3.Parameter{tier, whose},
		body:       BlockList{}, optionalBody: true, example: `{"sequence_hashes":["11452072432348230411",42]}`,
		replies: []reply{
			{200, "The pool that was emptied, or what became of each hash.", either{control.PoolsReset{}, control.BlocksReset{}}},
			refusal(400, "The body is malformed, or the worker does not suit the tier."), noPool, active, tooLarge,
			refusal(501, "The engine has no route that resets its cache."), engineFailed,
		},
	}, {
		pattern: "GET /live", id: "getLive", summary: "Check that the store runs", open: true,
		replies: []reply{{200, "It runs.", nil}},
	}, metrics, itself},
}

var (
	tooLarge     = refusal(413, "The body is over the limit.")
	noPool       = refusal(404, "There is no such pool.")
	active       = refusal(409, "A pool has active blocks.")
	engineFailed = refusal(502, "The engine did not answer as it should.")
)

// schemaNames replaces the names of Go types that need their package to make sense.
var schemaNames = map[string]string{"misses.Summary": "Misses", "activity.Summary": "Activity"}

// descriptions explain the schemas, and the fields whose names do not say enough.
var descriptions = map[string]string{
	"Worker.state":                      "starting, ready, down, ejected or draining; removed in the reply to a DELETE.",
	"Worker.index":                      "events, or predicted where the router knows the cache only from its own decisions.",
	"Worker.indexed_blocks":             "Blocks that the router believes to be on the worker's devices.",
	"Worker.engine":                     "vllm, sglang, llama.cpp, ollama or generic.",
	"Worker.cache_tokens":               "The size of each rank's KV cache.",
	"Worker.silent":                     "New requests avoid it, or one of its ranks: a health check or a test request is overdue, with no other sign of life.",
	"Worker.recovering":                 "It is coming back, and gets a growing share of requests.",
	"Worker.cordoned":                   "It should leave soon, and gets new conversations only if the others cannot keep up.",
	"Worker.errors":                     "Attempts that it has failed since it joined. Like retries and migrations, each counts when its request ends.",
	"Worker.retries":                    "Requests that left it to be sent again.",
	"Worker.migrations":                 "Streams that left it to go on elsewhere.",
	"Diagnosis.asleep":                  "The models that have no worker until a request wakes one. Present only with --wake-timeout.",
	"Worker.problem":                    "Why it is not ready.",
	"Worker.silent_ranks":               "Ranks that get requests but send no events.",
	"Worker.mismatched_ranks":           "Ranks whose events do not match the router's tokens.",
	"Worker.serves_peers":               "Other stores can fetch blocks from its store.",
	"Worker.fetch_tokens_per_second":    "How fast its store fetches from a usual peer.",
	"Worker.role":                       "prefill, decode or both. A worker with none is never part of a pair.",
	"Worker.transfer_tokens_per_second": "How fast its model's decoders have taken prompts from prefillers.",
	"NewWorker.spec":                    "A URL with optional overrides, as --worker takes it.",

	"Profile.problem":      "Why there is no profile.",
	"Profile.model":        "The base model.",
	"Profile.no_events":    "No worker publishes its cache's changes.",
	"Profile.split_flow":   "vllm or sglang, if workers have roles.",
	"Profile.notes":        "What is unsure or left out, for people to read.",
	"Timing":               "The milliseconds that a typical worker takes.",
	"Timing.request":       "From sending a request to its first token, prefill aside.",
	"Timing.prefill_token": "For each prompt token computed.",
	"Timing.prefill_pair":  "For each pair of a computed token and one before it.",
	"Timing.step":          "For each decoding step.",
	"Timing.step_token":    "For each token that a decoding step attends to.",
	"Member":               "A ready worker. Its sizes are those of each rank, and absent if unknown.",
	"Member.prefill_pace":  "How many times longer than a typical worker it takes for a prompt.",
	"Member.decode_pace":   "How many times longer than a typical worker it takes for a decoding step.",

	"Size.model":           "The base model. It is empty while the router knows none, and then stands for any.",
	"Size.role":            "prefill, decode or both, or empty.",
	"Size.workers":         "Those that may be sent requests now.",
	"Size.wanted":          "It includes those that are starting, and is 0 only with --wake-timeout.",
	"Size.why":             "The reason, for people to read.",
	"Size.starting":        "Those that are on their way. Any that seem stuck are left out.",
	"Size.startup_seconds": "How long a worker takes from its creation until it serves. Absent until that is known.",
	"Size.leaving":         "The workers that should be removed first.",
	"Replicas.wanted":      "The workers wanted, divided by the workers in a pod and rounded up.",

	"Explanation.model":           "The model that would serve the request, if it names an alias.",
	"Explanation.prefill_worker":  "The worker that would compute the prompt, if the request would be split. The chosen one would then decode.",
	"Explanation.prefill_rank":    "Absent if it is 0.",
	"Explanation.transfer_tokens": "What the decoder would take from the prefiller.",
	"Candidate.prefill_cost_ms":   "The cost of computing the prompt here for another worker. A pair costs the sum of its halves.",
	"Candidate.decode_cost_ms":    "The cost of taking the prompt from another worker and decoding here.",
	"Candidate.cost_ms":           "The policy's cost of serving the whole request here.",
	"Candidate.fetched_from":      "The worker from whose store its own would fetch.",
	"CachedTokens.device":         "The prefix that events confirm, in whole blocks.",
	"CachedTokens.host":           "The further tokens in the host tier.",
	"CachedTokens.disk":           "The further tokens in the disk tier.",
	"CachedTokens.predicted":      "The prefix that recent decisions imply.",
	"CachedTokens.fetched":        "The further tokens that its store would fetch from another.",

	"Account":              "Prompt tokens by their fate. Hit, first_seen, evicted, elsewhere and mispredicted add up to prompt_tokens.",
	"Account.first_seen":   "Never seen before.",
	"Account.evicted":      "Seen before, and since evicted.",
	"Account.elsewhere":    "Cached on another worker.",
	"Account.mispredicted": "Events, or else earlier decisions, placed them on the chosen worker, which did not have them.",
	"Account.fetched":      "The part of hit that a store fetched from another.",
	"Account.unfetched":    "The part of elsewhere that a store was asked to fetch, and that the engine computed after all.",
	"Estimate":             "The hit rate that caches this many times as large would have had.",
	"Finding.workers":      "Empty when the fault is not of particular workers.",
	"Finding.flag":         "What to add to the engine's command line.",

	"Activity.queued":          "Requests that wait now.",
	"Activity.points":          "Oldest first.",
	"Point":                    "The requests that ended in the seconds up to at_ms, a Unix time.",
	"Decisions.troubled":       "Those that failed, or were refused, retried or migrated. Absent when an id is given.",
	"Decision.id":              "The request's X-Request-Id.",
	"Decision.fetched_tokens":  "The part of predicted_tokens that the worker's store was asked to fetch, from that of the worker fetched_from.",
	"Decision.prefill_worker":  "The worker that computed the prompt of a split request. The counts of predicted, fetched and cached tokens are then of its cache.",
	"Decision.prefill_rank":    "Absent if it is 0.",
	"Decision.transfer_tokens": "What the decoder was expected to take from the prefiller.",
	"Decision.at_ms":           "The Unix time of its end, or of now if it runs.",
	"Decisions.more":           "More than 64 requests have the id.",
	"Decision.outcome":         "served, refused, failed or client_error, or running with a status of 0.",
	"Decision.stage":           "While it runs: reading, waking, tokenizing, queued, sent, streaming or recovering.",
	"Decision.problem":         "What went wrong, for people to read.",
	"Decision.error":           "The code of the router's own error. It is overloaded where the client's queue_full was for overload.",
	"Decision.model":           "A name that no engine lists is given only when an id is.",
	"Decision.alias":           "What the client called the model, if that was an alias.",
	"Decision.key":             "The name of its API key.",
	"Decision.attempts":        "The first seven, and the last.",
	"Attempt.start_ms":         "From the request's arrival.",
	"Attempt.status":           "That of the engine's error, if it gave one.",
	"Attempt.outcome":          "running, served, cancelled, rejected, diverted, unreachable, broken, stalled, error, declined, refused, lacking, aborted, drained, reworded, unpaired, abandoned or stopped.",

	"Pool":                      "A count is null if the engine does not give it.",
	"Pool.active_blocks":        "In use by a request.",
	"Pool.inactive_blocks":      "Cached, and free to be evicted.",
	"Pool.block_bytes":          "The size of block that empty_blocks counts.",
	"Pool.not_done":             "What could not be found out.",
	"PoolList.peers":            "Absent unless the store shares its blocks.",
	"Peer.id":                   "Names one run of that store. Absent if it has never given one.",
	"Peer.origin":               "listed (by --peer), bus, or inbound (it connected to this store).",
	"Peer.state":                "up, draining, connecting or failing.",
	"Peer.bytes_per_second":     "The measured speed of a fetch from it.",
	"PoolsReset.not_done":       "A line for each engine that cannot reset its cache.",
	"BlocksReset.not_reset":     "Blocks that stay, as when they are active.",
	"BlocksReset.not_done":      "Set if the engine cannot reset single blocks.",
	"S3Status":                  "Present if the store has --s3.",
	"S3Status.state":            "starting, ready or failing.",
	"S3Status.problem":          "Why it is failing.",
	"S3Status.objects":          "Those known to exist in the namespaces of the store's engines.",
	"S3Status.bytes_per_second": "The speed of one read, or 0 until it is measured.",
}
