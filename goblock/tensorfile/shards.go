package tensorfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
)

// openIndex follows a JSON file such as model.safetensors.index.json.
func openIndex(fsys fs.FS, name string, size int64) (*File, error) {
	if size > maxHeaderBytes {
		return nil, overLimit("the size of the index", uint64(size), maxHeaderBytes)
	}
	text, err := fs.ReadFile(fsys, name)
	if err != nil {
		return nil, withoutPath(err)
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.Unmarshal(bytes.TrimPrefix(text, []byte(byteOrderMark)), &index); err != nil {
		return nil, fmt.Errorf("it starts as JSON, but is truncated, corrupted or no index of shards: %w", err)
	}
	if len(index.WeightMap) == 0 {
		return nil, fmt.Errorf("%w, and has no weight_map as an index of shards does", errIndex)
	}
	folder, _ := path.Split(name)
	return openShards(fsys, folder, slices.Compact(slices.Sorted(maps.Values(index.WeightMap))), index.WeightMap)
}

// openShards merges files. owners, if there is an index, says which shard must hold each tensor.
func openShards(fsys fs.FS, folder string, shards []string, owners map[string]string) (_ *File, err error) {
	merged := &File{Tensors: Tensors{}, Shards: shards}
	defer func() {
		if err != nil {
			merged.Close()
		}
	}()
	holders := map[string]string{}
	for _, shard := range shards {
		file, err := openShard(fsys, folder, shard)
		if err != nil {
			return nil, err
		}
		merged.closers = append(merged.closers, file)
		merged.Format, merged.Paths = file.Format, append(merged.Paths, file.Paths...)
		if merged.Metadata == nil {
			merged.Metadata = file.Metadata
		}
		for _, name := range file.Tensors.Names() {
			if owner, listed := owners[name]; listed && owner != shard {
				continue
			}
			if other, taken := holders[name]; taken {
				return nil, fmt.Errorf("%s and %s both hold %q, so they are not shards of one model; name one file", other, shard, name)
			}
			merged.Tensors[name], holders[name] = file.Tensors[name], shard
		}
		if len(merged.Tensors) > maxTensors {
			return nil, tooMany("the number of tensors", maxTensors)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(owners)) {
		if merged.Tensors[name] == nil {
			return nil, fmt.Errorf("the index puts %q in shard %s, which does not hold it", name, owners[name])
		}
	}
	return merged, nil
}

// openShard checks the path as it is written. The file may be a link to elsewhere, as in Hugging Face's cache.
func openShard(fsys fs.FS, folder, shard string) (*File, error) {
	clean := path.Clean(strings.ReplaceAll(shard, `\`, "/"))
	if !fs.ValidPath(clean) || strings.Contains(clean, ":") {
		return nil, fmt.Errorf("the path of shard %q leaves the index's folder", shard)
	}
	name := folder + clean
	info, err := fs.Stat(fsys, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("shard %s is missing", shard)
	}
	var file *File
	if err == nil {
		file, err = openFile(fsys, name, info)
	}
	if err != nil {
		return nil, fmt.Errorf("shard %s: %w", shard, withoutPath(err))
	}
	return file, nil
}

// ErrNoWeights is the error for a folder that holds no tensor file.
var ErrNoWeights = errors.New("the folder holds no weights: no index, and no .safetensors, .pt, .pth, .bin, .ckpt, .npz or .npy file")

// Snapshot returns the folder that holds a model's files. That is dir, unless dir is a model's folder in
// Hugging Face's cache: then it is the snapshot of main, or else the only one.
func Snapshot(fsys fs.FS, dir string) string {
	snapshots := inside(dir, "snapshots")
	if revision, err := fs.ReadFile(fsys, inside(dir, "refs/main")); err == nil {
		return inside(snapshots, path.Base(strings.TrimSpace(string(revision))))
	}
	if _, err := fs.Stat(fsys, inside(dir, "blobs")); err == nil {
		if all, _ := fs.ReadDir(fsys, snapshots); len(all) == 1 {
			return inside(snapshots, all[0].Name())
		}
	}
	return dir
}

// inside joins without cleaning, which would change a path that has a link before "..".
func inside(dir, name string) string {
	if dir == "." {
		return name
	}
	return strings.TrimSuffix(dir, "/") + "/" + name
}

// chosenByConfig returns the weights file that a folder's config.json names, as the transformers library reads it.
func chosenByConfig(fsys fs.FS, folder string) (string, error) {
	var config struct {
		Weights string `json:"transformers_weights"`
	}
	if info, err := fs.Stat(fsys, folder+"config.json"); err == nil && info.Mode().IsRegular() && info.Size() <= maxHeaderBytes {
		text, _ := fs.ReadFile(fsys, folder+"config.json")
		_ = json.Unmarshal(bytes.TrimPrefix(text, []byte(byteOrderMark)), &config) // it may be any other program's
	}
	if config.Weights == "" {
		return "", nil
	}
	name := path.Clean(config.Weights)
	if !fs.ValidPath(name) || strings.ContainsAny(name, `:\`) {
		return "", fmt.Errorf("transformers_weights in config.json is %q, which leaves the folder", config.Weights)
	}
	return name, nil
}

// openFolder finds a model's weights. Only here do names matter, as a folder may also hold training state.
func openFolder(fsys fs.FS, name string) (*File, error) {
	name = Snapshot(fsys, name)
	folder := inside(name, "")
	if chosen, err := chosenByConfig(fsys, folder); err != nil {
		return nil, err
	} else if chosen != "" {
		if info, err := fs.Stat(fsys, folder+chosen); err != nil || info.IsDir() {
			return nil, fmt.Errorf("transformers_weights in config.json names %s, and there is no such file", chosen)
		}
		return openAs(chosen, fsys, folder+chosen)
	}
	entries, err := fs.ReadDir(fsys, name)
	if err != nil {
		return nil, withoutPath(err)
	}
	// In the order that the transformers library prefers them, and then whatever else could be weights.
	for _, patterns := range [][]string{
		{"model.safetensors"}, {"model.safetensors.index.json"}, {"pytorch_model.bin"}, {"pytorch_model.bin.index.json"},
		{"*.safetensors.index.json"}, {"*.index.json"}, {"*-[0-9]*-of-*[0-9].safetensors"}, {"*.safetensors"},
		{"*-[0-9]*-of-*[0-9].*"}, {"*.pt", "*.pth", "*.bin", "*.ckpt", "*.npz", "*.npy"},
	} {
		if files := matching(entries, patterns); len(files) > 0 {
			return openCandidates(fsys, folder, files)
		}
	}
	if len(matching(entries, []string{"*.distcp"})) > 0 {
		return nil, errors.New("it is a torch.distributed.checkpoint folder, whose .distcp files are not read; " + joinDistributed)
	}
	return nil, ErrNoWeights
}

func matching(entries []fs.DirEntry, patterns []string) (names []string) {
	for _, entry := range entries {
		if !entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") && slices.ContainsFunc(patterns, func(pattern string) bool {
			matched, _ := path.Match(pattern, entry.Name())
			return matched
		}) {
			names = append(names, entry.Name())
		}
	}
	return names
}

func openCandidates(fsys fs.FS, folder string, files []string) (*File, error) {
	missing, numbered := missingShard(files)
	switch {
	case missing != "":
		return nil, fmt.Errorf("shard %s is missing", missing)
	case numbered || len(files) > 1 && path.Ext(files[0]) == ".safetensors":
		return openShards(fsys, folder, files, nil)
	case len(files) > 1:
		return nil, fmt.Errorf("the folder holds several tensor files; name one of: %s", strings.Join(files, ", "))
	}
	return openAs(files[0], fsys, folder+files[0])
}

// missingShard looks for a gap in a series such as model-00001-of-00003.safetensors. files are sorted.
func missingShard(files []string) (missing string, numbered bool) {
	before, after, found := strings.Cut(files[0], "-of-")
	stem := strings.TrimRight(before, "0123456789")
	total, err := strconv.Atoi(strings.TrimSuffix(after, path.Ext(after)))
	if !found || err != nil || stem == before {
		return "", false
	}
	first := 1
	if strings.Trim(before[len(stem):], "0") == "" { // counted from 0: the total is then the last index, or one more
		first, total = 0, total-1
	}
	for i := first; i <= total; i++ {
		name := fmt.Sprintf("%s%0*d-of-%s", stem, len(before)-len(stem), i, after)
		if _, present := slices.BinarySearch(files, name); !present {
			return name, true
		}
	}
	return "", true
}
