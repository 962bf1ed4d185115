package prompt

// oddSamples is what agents seldom send, and encoders treat in ways of their own.
func oddSamples() (samples []sample) {
	const (
		user     = `{"role":"user","content":"Hi "}`
		system   = `{"role":"system","content":"Be brief."}`
		answer   = `{"role":"assistant","reasoning_content":"So","content":"Yes  "}`
		tool     = `{"type":"function","function":{"name":"f","parameters":{"type":"object","properties":{"n":{"type":"number","default":1e-5,"maximum":1e16}}}}}`
		bare     = `{"type":"function","function":{"name":"g"}}`
		resumed  = `,"add_generation_prompt":false,"continue_final_message":true`
		thinking = `,"chat_template_kwargs":{"thinking":true}`
		shape    = `{"type":"object","properties":{"b":{"type":"string"},"a":{"type":"integer"}}}`
		searched = `{"role":"assistant","content":[{"type":"tool_use","id":"abcdefghi","name":"f","input":{}}]},` +
			`{"role":"user","content":[{"type":"tool_result","tool_use_id":"abcdefghi","content":[{"type":"tool_reference","tool_name":"g"}]}]}`
	)
	call := func(arguments, result string) string {
		return `{"role":"assistant","tool_calls":[{"id":"abcdefghi","type":"function","function":{"name":"f","arguments":` + Quote(arguments) +
			`}}]},{"role":"tool","tool_call_id":"abcdefghi","content":` + Quote(result) + "}"
	}
	chat := func(rest string, messages ...string) string { return `"messages":` + jsonArray(messages...) + rest }
	for api, bodies := range [...][]string{
		Chat: {
			chat("", user, call("", "")),
			chat("", user, call("[1]", "[1.0,  \"\\u00e9\"]")),
			chat("", user, call("not JSON", " 7 ")),
			chat(`,"tools":`+jsonArray(tool, bare), user, call(`{"n":1e-5,"m":[1e16,-0.0,1e-7,18446744073709551616],"s":"<｜User｜>\u007f"}`, `"quoted"`)),
			chat(`,"tools":[]`, `{"role":"system","content":""}`, `{"role":"user","content":""}`),
			chat("", system, system, user, user, answer, answer, user),
			chat("", system),
			chat("", system, answer, user),
			chat("", user, answer),
			chat(resumed, user, `{"role":"assistant","content":"Ye "}`),
			chat(resumed, user, answer),
			chat(resumed+thinking, user, answer),
			chat(resumed+thinking, user, `{"role":"assistant","reasoning_content":"So","content":""}`),
			chat(`,"add_generation_prompt":false`, user),
			chat(`,"add_generation_prompt":false`, user, `{"role":"assistant","content":"Yes"}`),
			chat(`,"add_special_tokens":true`, user),
			chat(`,"response_format":{"type":"json_object"}`, user),
			chat(`,"response_format":{"type":"json_schema","json_schema":{"name":"s","schema":`+shape+"}}", system, user),
			chat(`,"chat_template_kwargs":{"thinking":true,"drop_thinking":false}`, user, answer, user),
			chat(`,"chat_template_kwargs":{"thinking":true,"reasoning_effort":37}`, user),
			chat(`,"reasoning_effort":"max"`, user),
			chat(thinking, `{"role":"developer","content":"Plan"}`, answer, user, `{"role":"latest_reminder","content":"Today"}`),
			chat("", `{"role":"user","content":"Name it","task":"title"}`),
			chat(`,"task":"action"`+thinking, user),
			chat("", `{"role":"system","content":"Own","tools":[`+tool+"]}", user),
			chat("", user, `{"role":"assistant","content":"At <｜ref｜>it<｜/ref｜> <｜User｜>"}`, `{"role":"user","content":"<｜ref｜>"}`),
			chat("", user, `{"role":"assistant","content":[{"type":"thinking","thinking":"So"},{"type":"text","text":"Yes "}]}`, user),
		},
		Completion: {`"prompt":"<｜User｜>[INST]Hi<|im_end|>"`, `"prompt":"def f(","suffix":"): pass"`},
		Responses: {
			`"input":"Hi","text":{"format":{"type":"json_schema","name":"s","schema":` + shape + "}}",
			`"input":"Hi","text":{"format":{"type":"json_object"}}`,
			`"input":"Hi","tools":[{"type":"namespace","name":"n","description":"N","tools":[{"type":"function","name":"f"}]}]`,
			`"input":[` + user + `,{"type":"function_call","call_id":"abcdefghi","name":"f","arguments":""},{"type":"function_call_output","call_id":"abcdefghi","output":""}]`,
		},
		Messages: {
			`"max_tokens":9,` + chat(`,"output_config":{"format":{"type":"json_schema","schema":`+shape+"}}", user),
			`"max_tokens":9,` + chat("", user, `{"role":"assistant","content":"Ye"}`),
			`"max_tokens":9,` + chat(`,"tools":[{"name":"f","input_schema":{}},{"name":"g","input_schema":{},"defer_loading":true}]`, user, searched),
		},
	} {
		for _, body := range bodies {
			samples = append(samples, sample{API(api), `{"model":"m",` + body + "}"})
		}
	}
	return samples
}
