package kv_test

import (
	"fmt"

	"github.com/stoker-llm/stoker/kv"
)

func Example() {
	tokens := []uint32{1, 2, 3, 4, 5, 6, 7, 8, 9, 10}

	// The last two tokens do not fill a block, so they have no hash.
	blocks := kv.Hasher{BlockSize: 4}.Append(nil, tokens)
	fmt.Println("contents:", blocks)
	fmt.Println("prefixes:", kv.AppendSequence(nil, blocks))

	// An adapter's blocks share nothing with the base model's.
	fmt.Println("adapter: ", kv.Hasher{BlockSize: 4, Adapter: "adapter-a"}.Append(nil, tokens))
	// Output:
	// contents: [14643705804678351452 16777012769546811212]
	// prefixes: [14643705804678351452 4945711292740353085]
	// adapter:  [11381080598872079209 5698110331184095209]
}
