package prompt

// A shape is a kind of request that is trusted or distrusted as a whole: an
// API, with tools or not, with options for the template or not.
type shape uint8

const (
	withTools shape = 1 << iota
	withOptions
	shapesPerAPI
	shapeCount = shape(Other) * shapesPerAPI
)

func shapeOf(r *Request) shape {
	s := shape(r.API) * shapesPerAPI
	for name, v := range r.body.Members() {
		switch name {
		case "tools":
			if v.First().Present() {
				s |= withTools
			}
		case "chat_template", "chat_template_kwargs", "documents", "continue_final_message", "add_generation_prompt",
			"reasoning_effort", "reasoning", "thinking", "output_config":
			if v.Present() {
				s |= withOptions
			}
		}
	}
	return s
}

func (s shape) String() string {
	return API(s/shapesPerAPI).String() + [...]string{"", " with tools", " with template options", " with tools and template options"}[s%shapesPerAPI]
}
