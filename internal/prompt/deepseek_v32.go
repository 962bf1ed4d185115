package prompt

import (
	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

func (p *deepSeekWriter) writeV32(r *Request) error {
	if err := p.readVLLM(r); err != nil {
		return err
	}
	p.putTools(functionsOf(p.tools)) // vLLM puts them before the system prompt.
	return p.putTurnsV32(p.messages, !p.rules.Before(35))
}

func (p *deepSeekWriter) writeSGLangV32(r *Request) error {
	if err := p.readPlain(r); err != nil {
		return err
	}
	p.thinking = jinja.Truth(p.option("thinking"))
	messages := p.messages
	for i := range messages {
		messages[i].parts = p.addPart(nil, textPart, p.spaced(messages[i].parts))
	}
	messages = p.settleLastMessage(messages, false)
	if len(messages) > 0 && messages[0].role == roleSystem {
		p.putText(messages[0].parts[0].text)
		messages = messages[1:]
	}
	if len(functionsOf(p.chosenTools())) > 0 { // Choosing one tool hides none here.
		p.putTools(functionsOf(p.tools))
	}
	return p.putTurnsV32(messages, false)
}

// putTurnsV32 heeds add_generation_prompt and continue_final_message only if heedsEnding is set.
func (p *deepSeekWriter) putTurnsV32(messages []message, heedsEnding bool) error {
	resume := heedsEnding && p.resume
	generate := !heedsEnding || p.generate && !resume
	lastUser := lastIndex(messages, func(m message) bool { return m.role == roleUser || m.role == roleDeveloper })
	caller := -1 // the last assistant's message so far
	for i := range messages {
		m, last := &messages[i], i == len(messages)-1
		content := p.flatten(m.parts, false)
		switch m.role {
		case roleSystem:
			p.putText(content)
		case roleUser, roleDeveloper:
			if p.put(p.user); m.role == roleDeveloper {
				p.put("\n\n# The user's message is: ")
			}
			if p.putText(content); !last || generate {
				p.put(p.assistant)
				p.putMode(p.thinking && i == lastUser)
			}
		case roleTool:
			if caller < 0 {
				return errDeepSeekChat
			}
			p.putResultV32(content, i-caller, len(messages[caller].calls), i >= lastUser)
		case roleAssistant:
			if caller = i; p.rust {
				sortResults(messages[i+1:min(i+1+len(m.calls), len(messages))], m.calls)
			}
			p.putReply(m, content, p.thinking && i > lastUser, last && resume)
			if last && heedsEnding && generate && !p.rust {
				p.put(p.assistant)
				p.putMode(p.thinking)
			}
		default:
			return errDeepSeekChat
		}
	}
	return nil
}

// putResultV32 writes the nth result, counted from 1, of a turn that made so many calls.
func (p *deepSeekWriter) putResultV32(content *jinja.Text, n, calls int, current bool) {
	if n == 1 {
		p.put("\n\n<function_results>")
	}
	p.put("\n<result>")
	p.putText(content)
	if p.put("</result>"); n == calls {
		p.put("\n</function_results>\n\n")
		p.putMode(p.thinking && current)
	}
}

// putReply writes an assistant's message after its opening. An open one is to be continued.
func (p *deepSeekWriter) putReply(m *message, content *jinja.Text, reasons, open bool) {
	if reasons {
		p.putAnswer(m.reasoning)
		stillReasoning := open && (!p.rust || p.version == deepSeekV32) && m.reasoning != nil && m.reasoning.Size() > 0 && content.Size() == 0 && len(m.calls) == 0
		if !stillReasoning {
			p.put(p.endThink)
		}
	}
	p.putAnswer(content)
	if p.putCalls(m.calls); !open {
		p.put(p.end)
	}
}
