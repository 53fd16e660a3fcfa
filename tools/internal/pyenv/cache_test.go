//go:build unix

package pyenv

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/torchparity/torchparity/tools/testenv"
)

// fakeMicromamba logs each install and makes a "python" that reports $GIVES. $THEN runs before it ends.
const fakeMicromamba = `#!/bin/sh
PATH=/usr/bin:/bin
if [ "$1" = search ]; then echo "$LISTING"; exit; fi
echo "$@" >> "$INSTALLS"
mkdir -p "$5/bin"
printf '#!/bin/sh\necho %s\n' "$GIVES" > "$5/bin/python"
chmod +x "$5/bin/python"
eval "$THEN"
`

// fakeCache returns a cache whose only installer is fakeMicromamba, and a reader of its log.
func fakeCache(t *testing.T, gives string) (cache Cache, installs func() []string) {
	t.Helper()
	bin, log := t.TempDir(), filepath.Join(t.TempDir(), "installs")
	require.NoError(t, os.WriteFile(filepath.Join(bin, "micromamba"), []byte(fakeMicromamba), 0o755))
	for name, value := range map[string]string{
		"PATH": bin, "INSTALLS": log, "GIVES": gives, "THEN": "", "TORCHPARITY_INSTALLER": "", "TORCHPARITY_PYTHON": "",
	} {
		t.Setenv(name, value)
	}
	return Cache{Dir: t.TempDir()}, func() []string {
		text, _ := os.ReadFile(log)
		return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
	}
}

var old = Spec{Torch: Version{2, 3, 1}}

func TestConcurrentAndLaterRunsShareOneInstall(t *testing.T) {
	cache, installs := fakeCache(t, "2.3.1.post100")
	t.Setenv("THEN", "sleep 0.1")
	var runs errgroup.Group
	for range 4 {
		runs.Go(func() error {
			_, err := cache.Ensure(t.Context(), old)
			return err
		})
	}
	require.NoError(t, runs.Wait())

	env, err := cache.Ensure(t.Context(), old)
	require.NoError(t, err)
	assert.False(t, env.Fresh)
	assert.Equal(t, "2.3.1.post100", env.Torch)
	require.Len(t, installs(), 1)
	assert.Contains(t, installs()[0], "numpy<2 safetensors packaging pytorch=2.3.1=cpu*")
}

func TestFailedInstallLeavesNothing(t *testing.T) {
	for name, c := range map[string]struct{ gives, then, want string }{
		"another release": {"2.2.0", "", `gave PyTorch "2.2.0"`},
		"solver fails":    {"2.3.1", "echo nothing provides mkl; exit 1", "nothing provides mkl"},
		"import fails":    {"2.3.1", `echo 'exit 1' >> "$5/bin/python"`, "exit status 1"},
	} {
		t.Run(name, func(t *testing.T) {
			cache, _ := fakeCache(t, c.gives)
			t.Setenv("THEN", c.then)
			_, err := cache.Ensure(t.Context(), old)
			require.ErrorContains(t, err, c.want)
			environments, err := cache.List()
			require.NoError(t, err)
			assert.Empty(t, environments)
		})
	}
}

func TestInterruptedInstallIsMadeAgain(t *testing.T) {
	cache, installs := fakeCache(t, "2.3.1")
	t.Setenv("THEN", "exec sleep 60")
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := cache.Ensure(ctx, old)
	require.ErrorIs(t, err, context.DeadlineExceeded)

	t.Setenv("THEN", "")
	before := len(installs())
	env, err := cache.Ensure(t.Context(), old)
	require.NoError(t, err)
	assert.True(t, env.Fresh)
	assert.Len(t, installs(), before+1)
}

func TestDamagedEnvironmentIsNeverReused(t *testing.T) {
	for name, damage := range map[string]func(dir string) error{
		"no record":        func(dir string) error { return os.Remove(filepath.Join(dir, recordName)) },
		"record cut short": func(dir string) error { return os.Truncate(filepath.Join(dir, recordName), 20) },
		"no interpreter":   func(dir string) error { return os.Remove(filepath.Join(dir, "bin", "python")) },
	} {
		t.Run(name, func(t *testing.T) {
			cache, installs := fakeCache(t, "2.3.1")
			env, err := cache.Ensure(t.Context(), old)
			require.NoError(t, err)
			dir := filepath.Dir(filepath.Dir(env.Python))
			require.NoError(t, os.WriteFile(filepath.Join(dir, "leftover"), nil, 0o644))
			require.NoError(t, damage(dir))
			listed, err := cache.List()
			require.NoError(t, err)
			assert.Equal(t, []Environment{{Name: env.Name}}, listed)

			_, err = cache.Ensure(t.Context(), old)
			require.NoError(t, err)
			assert.Len(t, installs(), 2)
			assert.NoFileExists(t, filepath.Join(dir, "leftover"))
		})
	}
}

func TestListAndRemoveTouchOnlyEnvironments(t *testing.T) {
	cache, _ := fakeCache(t, "2.3.1")
	env, err := cache.Ensure(t.Context(), old)
	require.NoError(t, err)
	theirs := filepath.Join(cache.Dir, "environments", "theirs")
	require.NoError(t, os.Mkdir(theirs, 0o755))

	listed, err := cache.List()
	require.NoError(t, err)
	require.Len(t, listed, 1)
	require.NoError(t, cache.Remove(t.Context(), listed[0]))
	assert.NoFileExists(t, env.Python)
	assert.DirExists(t, theirs)
	assert.Error(t, cache.Remove(t.Context(), Environment{Name: ".."}))
}

func TestReleasesAreSortedAsNumbers(t *testing.T) {
	cache, _ := fakeCache(t, "")
	const builds = `[{"version": "2.10.0"}, {"version": "2.9.1"}, {"version": "2.9.1"}, {"version": "2.11.0rc1"}]`
	for _, listing := range []string{`{"pytorch": ` + builds + `}`, `{"result": {"pkgs": ` + builds + `}}`} {
		t.Setenv("LISTING", listing)
		releases, err := cache.Releases(t.Context(), false)
		require.NoError(t, err)
		assert.Equal(t, []Version{{2, 9, 1}, {2, 10, 0}}, releases)
	}
}

func TestOnlyNamesAndNumbersReachAnInstaller(t *testing.T) {
	for _, text := range []string{"", "2", "2.4.1; true", "$(true)", "--prefix=x", "2.4.1\n", "2.4.*", "../2.4.1"} {
		_, err := ParseVersion(text)
		assert.Error(t, err, text)
	}
	cache, installs := fakeCache(t, "2.3.1")
	for _, name := range []string{"", "--index-url=x", "a b", "channel::a", "./a"} {
		_, err := cache.Ensure(t.Context(), Spec{Packages: []string{name}})
		assert.ErrorContains(t, err, "is not a package", name)
	}
	assert.Empty(t, installs())
}

func TestResolvePrefersWhatTheUserHas(t *testing.T) {
	cache, installs := fakeCache(t, Pinned.String())
	python := func(dir, body string) string {
		path := filepath.Join(dir, "python")
		require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\n"+body), 0o755))
		return path
	}
	resolve := func(flag string) string {
		path, err := cache.Resolve(t.Context(), flag)
		require.NoError(t, err)
		return path
	}

	onPath := python(os.Getenv("PATH"), "exit 0")
	assert.Equal(t, onPath, resolve(""))
	assert.Empty(t, installs())
	python(os.Getenv("PATH"), "exit 1") // it lacks PyTorch
	assert.Contains(t, resolve(""), cache.Dir)

	named, flagged := python(t.TempDir(), ""), python(t.TempDir(), "")
	t.Setenv("TORCHPARITY_PYTHON", named)
	assert.Equal(t, named, resolve(""))
	assert.Equal(t, flagged, resolve(flagged))
	_, err := cache.Resolve(t.Context(), filepath.Join(t.TempDir(), "missing"))
	assert.ErrorContains(t, err, "no Python interpreter")
}

func TestAReleaseWithNoBuildNamesOneThatHas(t *testing.T) {
	cache, _ := fakeCache(t, "")
	t.Setenv("THEN", "exit 1")
	t.Setenv("LISTING", `{"pytorch": [{"version": "2.1.0"}, {"version": "2.2.2"}]}`)
	_, err := cache.Resolve(t.Context(), "", "transformers>=5")
	assert.ErrorContains(t, err, "torchparity env install 2.2.2 --with transformers`")
}

func TestAPackageThatIsTooOldDoesNotCount(t *testing.T) {
	python, dir := testenv.Python(t), t.TempDir()
	require.NoError(t, os.CopyFS(dir, fstest.MapFS{
		"transformers.py":                        {},
		"transformers-4.57.1.dist-info/METADATA": {Data: []byte("Name: transformers\nVersion: 4.57.1\n")},
	}))
	assert.True(t, Has(t.Context(), python, "transformers>=5"))
	t.Setenv("PYTHONPATH", dir)
	assert.True(t, Has(t.Context(), python, "transformers"))
	assert.False(t, Has(t.Context(), python, "transformers>=5"))
}

func TestAnEnvironmentDoesNotSeeTheUsersPackages(t *testing.T) {
	python := testenv.Python(t)
	cache, _ := fakeCache(t, "2.3.1")
	env, err := cache.Ensure(t.Context(), old)
	require.NoError(t, err)
	require.NoError(t, errors.Join(os.Remove(env.Python), os.Symlink(python, env.Python)))
	printed, err := run(t.Context(), []string{env.Python, "-c", "import site; print(site.ENABLE_USER_SITE)"})
	require.NoError(t, err)
	assert.Equal(t, "False\n", string(printed))
}
