package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"tailscale.com/ipn"
)

// Tailscale keeps two things in files that must move with a device: Tailnet Lock's signing keys, and the
// cached network map, if the tailnet allows caching. Each is saved in the device's state as an archive.

// archive names a set of files, and the key in the state that holds them.
type archive struct {
	key     ipn.StateKey
	pattern string
}

var (
	lockArchive = archive{"tailport-tailnet-lock", "tka-profiles/*/*"}
	mapArchive  = archive{"tailport-network-map", "profile-data/*/netmap-cache"}
)

const (
	// maxArchiveBytes lets both archives fit in a Secret, which holds 1 MiB.
	maxArchiveBytes = 448 << 10
	// maxUnpackedBytes keeps a damaged archive from filling the disk.
	maxUnpackedBytes = 64 << 20

	filePoll = 10 * time.Second
	// minMapSaveInterval limits the writes to the Secret, because a tailnet's peers can change all the time.
	minMapSaveInterval = time.Minute
	// mapRefreshInterval is how often the map is saved if only a peer's details, such as its endpoints,
	// change.
	mapRefreshInterval = time.Hour
)

// peerFilePrefix marks the files of the cached network map that each hold one peer.
var peerFilePrefix = hex.EncodeToString([]byte("peer-"))

type savedFiles struct {
	dir   string
	store ipn.StateStore

	mu       sync.Mutex
	versions map[archive]uint64
}

func (f *savedFiles) restore() (failures error) {
	for _, kind := range []archive{lockArchive, mapArchive} {
		if packed, err := f.store.ReadState(kind.key); err == nil {
			if err := unpack(packed, f.dir); err != nil {
				// A partly unpacked archive is worse than none.
				paths, _ := filepath.Glob(filepath.Join(f.dir, kind.pattern))
				for _, path := range paths {
					os.RemoveAll(filepath.Dir(path))
				}
				failures = errors.Join(failures, fmt.Errorf("the saved %s is damaged, and is not used: %w", kind.key, err))
			}
		}
	}
	return failures
}

// startSaving saves changed files in the background. stop saves them a last time.
func (f *savedFiles) startSaving() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var saving sync.WaitGroup
	saving.Go(func() {
		var mapSavedAt time.Time
		for ticks, isLast := time.Tick(filePoll), false; !isLast; {
			select {
			case <-ticks:
			case <-ctx.Done():
				isLast = true
			}
			f.saveLock()
			age := time.Since(mapSavedAt)
			if (isLast || age >= minMapSaveInterval) && f.save(mapArchive, isLast || age >= mapRefreshInterval) {
				mapSavedAt = time.Now()
			}
		}
	})
	return func() {
		cancel()
		saving.Wait()
	}
}

func (f *savedFiles) saveLock() {
	f.save(lockArchive, false)
}

// save stores an archive if its files have changed or always is true, and reports whether it saved any file.
func (f *savedFiles) save(kind archive, always bool) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	paths, version, err := list(f.dir, kind.pattern)
	if last, known := f.versions[kind]; err != nil || known && last == version && !always {
		return false
	}
	packed, err := pack(f.dir, paths)
	if err != nil {
		return false // a file was just deleted; the next poll saves the others
	}
	if f.versions == nil {
		f.versions = map[archive]uint64{}
	}
	f.versions[kind] = version
	if len(packed) > maxArchiveBytes {
		fmt.Fprintf(os.Stderr, "%s has %d bytes, which is too large to save\n", kind.key, len(packed))
		if kind == lockArchive {
			return false // older signing keys still keep unsigned peers out
		}
		packed = nil // an older map could have older access rules
	}
	f.store.WriteState(kind.key, packed)
	return len(paths) > 0
}

// list finds the files in the directories that match the pattern. The version is a hash of their names and
// contents, without the contents of the peers' files.
func list(dir, pattern string) (paths []string, version uint64, err error) {
	files, hash := os.DirFS(dir), fnv.New64()
	roots, err := fs.Glob(files, pattern)
	for _, root := range roots {
		err = errors.Join(err, fs.WalkDir(files, root, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			paths = append(paths, path)
			io.WriteString(hash, path)
			if strings.HasPrefix(entry.Name(), peerFilePrefix) {
				return nil
			}
			content, err := fs.ReadFile(files, path)
			hash.Write(content)
			return err
		}))
	}
	return paths, hash.Sum64(), err
}

// pack returns the same bytes for the same files, and nil if there are no files.
func pack(dir string, paths []string) ([]byte, error) {
	if len(paths) == 0 {
		return nil, nil
	}
	var packed bytes.Buffer
	compressor := gzip.NewWriter(&packed)
	writer := tar.NewWriter(compressor)
	for _, path := range paths {
		content, err := os.ReadFile(filepath.Join(dir, path))
		if err == nil {
			err = writer.WriteHeader(&tar.Header{Name: path, Size: int64(len(content))})
		}
		if err == nil {
			_, err = writer.Write(content)
		}
		if err != nil {
			return nil, err
		}
	}
	err := errors.Join(writer.Close(), compressor.Close())
	return packed.Bytes(), err
}

func unpack(packed []byte, dir string) error {
	decompressor, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return err
	}
	unpacked := io.LimitReader(decompressor, maxUnpackedBytes)
	for reader := tar.NewReader(unpacked); ; {
		header, err := reader.Next()
		if err == io.EOF {
			_, err = io.Copy(io.Discard, unpacked) // the checksum comes last
			return err
		} else if err != nil {
			return err
		} else if !filepath.IsLocal(header.Name) {
			return errors.New("a file's path leads out of the directory")
		}
		content, err := io.ReadAll(reader)
		path := filepath.Join(dir, header.Name)
		if err := errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, content, 0o600)); err != nil {
			return err
		}
	}
}
