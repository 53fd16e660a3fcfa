package scratch_test

import (
	"fmt"
	"log"
	"os"

	"github.com/torchparity/torchparity/tools/internal/scratch"
)

func ExampleNew() {
	dir, remove, err := scratch.New()
	if err != nil {
		log.Fatal(err)
	}
	_, removeOther, err := scratch.New() // leaves alone a folder that is in use
	if err != nil {
		log.Fatal(err)
	}
	removeOther()
	_, before := os.Stat(dir)
	remove()
	_, after := os.Stat(dir)
	fmt.Println(before == nil, after == nil)
	// Output: true false
}
