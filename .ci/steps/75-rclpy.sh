# shellcheck shell=bash
# The DDS bridge against real rclpy on Fast DDS, in a network namespace that has only `lo`.
need_debian ip iproute2
need_debian g++ g++
need_python rclpy checks/real_ros/requirements.txt
ros="$TOOLS/venv-rclpy"
export AMENT_PREFIX_PATH=$ros

# nav2_msgs has no wheel, so a stand-in is built into the environment, again whenever it or a wheel changes.
sources=$(find checks/real_ros/{nav2_msgs,requirements.txt} -type f -exec sha256sum {} + | sort)
if [ "$sources" != "$(cat "$ros/nav2_msgs.built" 2>/dev/null)" ]; then
  headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [ -e "$headers/Python.h" ] || need_debian "$headers/Python.h" python3-dev
  # The wheels name include folders of the machine that built them.
  sed -i 's|"/opt/python/[^"]*"|""|' "$ros"/share/*/cmake/*generator_pyExport.cmake
  build=$(mktemp -d)
  trap 'rm -rf "$build"' EXIT
  cmake -S checks/real_ros/nav2_msgs -B "$build" -G Ninja -Wno-dev --log-level=ERROR \
    -DCMAKE_PREFIX_PATH="$ros" -DCMAKE_INSTALL_PREFIX="$ros" -DBUILD_TESTING=OFF
  cmake --build "$build" -- --quiet
  cmake --install "$build" >/dev/null
  echo "$sources" >"$ros/nav2_msgs.built"
fi

.ci/isolated pytest checks/real_ros
