package prompt

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// oddSchema draws a JSON schema from every keyword that Harmony reads, with values of the right type and the wrong.
func (a agent) oddSchema(depth int) string {
	if depth > 0 && a.oneIn(16) {
		return a.pick("true", "null", `"string"`, "[]", "{}")
	}
	several := func(item func(i int) string) (items []string) {
		for i := range a.IntN(4) {
			items = append(items, item(i))
		}
		return items
	}
	kind := a.pick(`"string"`, `"string"`, `"integer"`, `"number"`, `"boolean"`, `"null"`, `"array"`, `"array"`, `"object"`, `"object"`,
		`["integer","null"]`, `["array",1,"object"]`, "[]", "7", "")
	var properties, items, oneOf string
	if depth == 0 && !a.oneIn(8) {
		kind = `"object"`
	}
	if depth < 3 {
		inner := func(int) string { return a.oddSchema(depth + 1) }
		members := several(func(i int) string { return a.pick(`"a"`, `"null-able é"`, fmt.Sprintf(`"p%d"`, i)) + ":" + inner(i) })
		if properties = a.pick("[]", "null", ""); kind == `"object"` && !a.oneIn(8) {
			properties = "{" + strings.Join(append(members, `"z":`+inner(0)), ",") + "}"
		}
		items = a.pick(inner(0), inner(0), "")
		oneOf = a.rarely(4, jsonArray(several(inner)...), jsonArray(inner(0), inner(1)), jsonArray(inner(0)), "null")
	}
	value := a.pick(`"up"`, `"say \"hi\"\n\u0001\u007f/é"`, `""`, "null", "true", "-3", "-0", "2.0", "0.25", "-0.0", "6e5", "1e16", "1e-5", "1.5e-7", "1e100",
		"18446744073709551615", "18446744073709551616", `[1, "a", [], 1e-6]`, `{"b": null, "a": {"\n": 1.0}}`)
	return jsonObject("type", kind, "title", a.rarely(5, `"Title"`, "1"), "description", a.rarely(2, `"Same"`, `"Same"`, `"Two\nlines"`, `"May be null"`, `""`, "null"),
		"properties", properties, "required", a.rarely(2, `["a","p1"]`, `["z",1]`, `"a"`), "items", items, "oneOf", oneOf,
		"enum", a.rarely(3, `["up","d\"own"]`, `[1,"a",null]`, "[1,2]", "[]"), "nullable", a.rarely(3, "true", "true", "false", "1"),
		"examples", a.rarely(6, `["x",2,"y\nz"]`, "[1]", "[]"), "default", a.rarely(2, value))
}

// harmonySamples adds what agents seldom send, and Harmony treats in a way of its own.
func harmonySamples() []sample {
	samples := agentSamples(1, 40)
	a := agent{rand.New(rand.NewPCG(2, 2))}
	for range 40 {
		var tools []string
		for i := range 3 {
			description := a.pick(`""`, `"One"`, `"One\n"`, `"\nOne\r\n\r\nTwo\rThree\r"`)
			tools = append(tools, jsonObject("type", `"function"`, "name", fmt.Sprintf(`"f%d"`, i), "description", description, "parameters", a.oddSchema(0)))
		}
		samples = append(samples, sample{Responses, `{"model":"m","input":"Hi","tools":` + jsonArray(tools...) + "}"})
	}
	const (
		user    = `{"role":"user","content":"Hi"}`
		image   = `{"type":"image","source":{"type":"url","url":"data:image/png;base64,AAAA"}}`
		billed  = `"x-anthropic-billing-header: 1\nBe brief."`
		thought = `{"type":"reasoning","id":"r","summary":[],"content":[{"type":"reasoning_text","text":"So"},{"type":"reasoning_text","text":"then"}]}`
		final   = `{"role":"assistant","content":"Done","phase":"final_answer"}`
		called  = `{"type":"function_call","call_id":"1","name":"f","arguments":""},{"type":"function_call_output","call_id":"1","output":""}`
		tool    = `{"type":"function","name":"f","description":"Old"}`
	)
	call := func(name, arguments string) string {
		return `{"role":"assistant","tool_calls":[{"id":"1","type":"function","function":{"name":"` + name + `","arguments":"` + arguments +
			`"}}]},{"role":"tool","tool_call_id":"1","content":"ok"}`
	}
	for api, bodies := range [...][]string{
		Chat: {
			`"messages":[` + user + "," + call("first", "") + "," + call("ends with space ", `{\"a\":  1}`) + "]",
			`"messages":[` + user + "," + call("a-1_", "{}") + `,{"role":"tool","tool_call_id":"unknown","content":""}]`,
			`"messages":[{"role":"system","content":""},` + user + `,{"role":"system","content":""}],"tools":[{"type":"function","function":{"name":"f"}}]`,
			`"messages":[{"role":"system","content":""},` + user + `],"tools":[]`,
			`"messages":[{"role":"developer","content":` + billed + "}," + user + `,{"role":"system","content":` + billed + "}]",
			`"messages":[{"role":"user","content":[{"type":"text","text":"hel"},{"type":"text","text":"lo"},{"type":"image_url","image_url":{"url":"data:image/png;base64,AAAA"}}]}]`,
			`"messages":[` + user + `,{"role":"assistant","reasoning":"So","content":[{"type":"text","text":""},{"type":"text","text":"b"}]},{"role":"user","content":""}]`,
			`"messages":[` + user + `,{"role":"assistant","reasoning":"So","content":"Yes"}],"add_generation_prompt":false`,
			`"messages":[` + user + `,{"role":"assistant","content":"Ye"}],"add_generation_prompt":false,"continue_final_message":true`,
			`"messages":[` + user + `],"add_special_tokens":true,"response_format":{"type":"json_object"}`,
			`"messages":[` + user + `],"truncate_prompt_tokens":20`,
		},
		Completion: {`"prompt":"<|start|>user<|message|>Hi<|end|>"`},
		Responses: {
			`"input":[` + user + "," + thought + "," + final + "," + user + "," + thought + "," + final + "," + user + "]",
			`"input":[` + user + "," + thought + "," + final + "," + user + "," + thought + "," + called + `],"tools":[` + tool + "]",
			`"input":[` + user + "," + thought + `,{"role":"assistant","content":"Wait","phase":"commentary"},` + called + "," + strings.ReplaceAll(called, `"f"`, `"g"`) + "]",
			`"input":[{"role":"system","content":` + billed + "}," + user + `,{"role":"system","content":""},{"role":"assistant","content":""}]`,
			`"input":[{"role":"system","content":""},` + user + `],"tools":[` + tool + "]",
			`"input":"","instructions":` + billed,
			`"input":[{"type":"additional_tools","role":"developer","tools":[{"type":"function","name":"g","description":"G"},` + strings.Replace(tool, "Old", "New", 1) +
				`]},{"role":"developer","content":"Go"},` + user + `],"tools":[` + tool + "]",
			`"input":"Hi","tools":[{"type":"code_interpreter","container":{"type":"auto"}}]`,
			`"input":"Hi","tools":[{"type":"namespace","name":"n","description":"N","tools":[` + tool + "]}]",
			`"input":[` + user + "," + strings.Replace(called, `"arguments":""`, `"arguments":{"a": [1, "é"]}`, 1) + "]",
		},
		Messages: {
			`"max_tokens":9,"system":` + billed + `,"messages":[` + user + "]",
			`"max_tokens":9,"messages":[{"role":"system","content":"One"},` + user + `,{"role":"system","content":"Two"},` + user + "]",
			`"max_tokens":9,"messages":[` + user + `,{"role":"assistant","content":[{"type":"tool_use","id":"1","name":"f","input":{"🙂":"\u007f\u2028"}}]},` +
				`{"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":[` + image + "]}," + image + `,{"type":"text","text":"See"}]}]`,
		},
	} {
		for _, body := range bodies {
			samples = append(samples, sample{API(api), `{"model":"m",` + body + "}"})
		}
	}
	return samples
}
