package pyenv_test

import (
	"fmt"

	"github.com/torchparity/torchparity/tools/internal/pyenv"
)

func ExampleRelease() {
	fmt.Println(pyenv.Release("2.3.1.post100"), pyenv.Release("2.5.0+cu124"))
	// Output: 2.3.1 2.5.0
}
